install_rllib() {
    # Ray 2.38 is the last release whose policy server works. It needs numpy 1, which newer pyarrow refuses.
    new_venv "$1/old" torch==2.13.0 'ray[rllib]==2.38.0' numpy==1.26.4 pyarrow==17.0.0 pandas==2.2.3 'setuptools<80'
    new_venv "$1/current" torch==2.13.0 'ray[rllib]==2.60.1' msgpack-numpy
}
