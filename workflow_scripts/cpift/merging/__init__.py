"""Model merging methods, one per module. They are registered in cpift/config/methods.py."""
