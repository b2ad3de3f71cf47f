"""`gradwatch run`. Until the script trains, it imports nothing beyond the standard library.

`command` runs the script and reports. In that process and each child, `tripwires` waits for training to begin, and
then `process` keeps the runs. The processes meet on the `board`.
"""
