"""What can be known before a run: of the machine (`doctor`), and of a config (`dry_run`)."""
