"""Any other architecture, run by transformers behind the decoder's interface."""
