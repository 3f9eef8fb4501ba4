"""Advantages, losses and reducers: small pure functions, chosen by name or as `file.py:function`."""
