from opweld.cli.main import main

main()
