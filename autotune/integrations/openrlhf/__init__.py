"""OpenRLHF: its log."""
