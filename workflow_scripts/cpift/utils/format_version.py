# The version of all formats that cpift stores. When a format changes, increment this and add a conversion to
# migrations.py.
FORMAT_VERSION = 1
