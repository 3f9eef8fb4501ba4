"""The dashboard: one page, which is written to a file or served live."""
