install_chromium() {
    if ! command -v chromium >/dev/null; then
        if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
            echo "chromium is not on PATH. Install it (on Debian: apt-get install chromium) and run this again." >&2
            exit 1
        fi
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-inter >/dev/null
    fi
    ln -s "$(command -v chromium)" "$1/chromium"
}
