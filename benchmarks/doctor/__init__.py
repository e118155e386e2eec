"""How well and how early the doctor calls real and synthetic runs."""
