"""`commlib bench`: commlib and its peers, interleaved in one run."""
