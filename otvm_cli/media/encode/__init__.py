"""Writers of videos and images."""
