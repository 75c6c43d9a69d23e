from edgesketch.cli import main

main()
