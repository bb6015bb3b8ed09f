"""The lock that `os.fork` waits for, so that a forked process inherits no work that another thread has half done.

There is only one, as a finalizer may take it in any thread at any time, and two could then deadlock.
"""

import os
import threading

lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # The child's thread has another identity than the owner's, so it cannot release the lock.
    _renew = getattr(lock, "_at_fork_reinit", lock.release)
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew)
