from rnnstream.cli.main import main

raise SystemExit(main())
