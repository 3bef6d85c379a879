"""The lowest layer of the package. Nothing here knows about a particular operator or backend.

It has dtypes, tensor layouts, programs (a call's work as a list of steps), recipes (a reduction's
arithmetic), exchanges between ranks, and every use of torch's private names.
"""
