from inferdiff.cli import main

raise SystemExit(main())
