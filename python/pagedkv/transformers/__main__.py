import sys

from pagedkv.transformers._launch.command import main

sys.exit(main())
