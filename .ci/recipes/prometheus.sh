install_prometheus() {
    # Unpacked, not installed: that needs no root and starts no service. The package lists are its own too,
    # since a fresh machine has none. The server and promtool need only libc.
    local apt=(apt-get -qq -o "Dir::State::Lists=$1/apt" -o "Dir::Cache=$1/apt" -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$1/apt/partial"
    "${apt[@]}" update
    (cd "$1/apt" && "${apt[@]}" download prometheus)
    dpkg -x "$1"/apt/prometheus_*.deb "$1"
    rm -r "$1/apt"
}
