install_openenv() {
    new_venv "$1/venv" openenv==0.10.0
}
