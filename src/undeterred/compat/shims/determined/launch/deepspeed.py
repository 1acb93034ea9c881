import sys

from undeterred.compat import mirror
from undeterred.launch.deepspeed import main

__getattr__, __dir__ = mirror(globals(), "undeterred.launch.deepspeed")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
