from tunestack.cli import main

main()
