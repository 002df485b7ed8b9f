install_sagemaker() {
    # sagemaker-core imports six without declaring it. The rft package needs none of sagemaker-train's own
    # requirements, which include torch.
    new_venv "$1/venv" sagemaker-core==2.27.0 six
    "$1/venv/bin/python" -m pip install --quiet --no-compile --no-deps sagemaker-train==1.27.0
}
