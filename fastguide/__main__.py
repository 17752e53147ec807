from fastguide.cli import main

main(prog_name="fastguide")
