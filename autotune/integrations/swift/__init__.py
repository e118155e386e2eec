"""ms-swift: its log."""
