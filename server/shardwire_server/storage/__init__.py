"""Where bytes come from. Nothing here knows how a file divides into records."""
