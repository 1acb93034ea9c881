import sys

from undeterred.compat import mirror
from undeterred.launch.horovod import main

__getattr__, __dir__ = mirror(globals(), "undeterred.launch.horovod")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
