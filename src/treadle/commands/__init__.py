"""One file for each verb of the `treadle` command. Each imports what it needs when it runs, so `--help` is quick."""
