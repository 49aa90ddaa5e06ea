"""The `hs-assets` command. It parses arguments and prints results; the work is done in the other packages."""
