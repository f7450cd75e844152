from inferq.cli.main import main

main()
