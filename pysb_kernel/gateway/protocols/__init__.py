"""One module for each protocol, named as a rule names it. `gateway/interface.py` has their form."""
