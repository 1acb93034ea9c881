import sys

from undeterred.compat import mirror
from undeterred.launch.wrap_rank import main

__getattr__, __dir__ = mirror(globals(), "undeterred.launch.wrap_rank")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
