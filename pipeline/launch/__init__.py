"""Reading and writing launch scripts and flags."""
