"""Python runs this at the start of every process that the tests launch, because its directory is on PYTHONPATH.

Importing torch and Lightning makes a million objects that never become garbage. The garbage collector would walk them
over and over during the import and again at the exit, which doubles the time of a short program.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
