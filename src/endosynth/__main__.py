from endosynth.cli import main

main()
