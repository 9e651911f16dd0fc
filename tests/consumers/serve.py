"""`python -m tests.consumers.serve MODULE` calls that module's functions for a test, so that it is imported once."""

import importlib
import logging
import os
import pickle
import sys
import traceback
import warnings

if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    module = importlib.import_module(sys.argv[1])
    while True:
        try:
            name, args, options = pickle.load(sys.stdin.buffer)
        except EOFError:
            break
        try:
            reply = True, getattr(module, name)(*args, **options)
        except Exception:
            reply = False, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
