import sys

from undeterred.compat import mirror
from undeterred.launch.tensorflow import main

__getattr__, __dir__ = mirror(globals(), "undeterred.launch.tensorflow")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
