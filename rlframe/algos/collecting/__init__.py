"""rlframe's own loops of collection, which give the same bits as SB3's in less time.

They run with the fast engine, unless the user's code could tell the difference. `choice.py` decides that.
"""
