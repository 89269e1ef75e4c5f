from padlight.cli import main

main()
