from pysb_kernel.cli import main

raise SystemExit(main())
