install_model() {
    if ! command -v micromamba >/dev/null; then
        echo "llama.cpp is installed with micromamba, which is not on PATH. Install it and run this again." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$1/llama" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
    new_venv "$1/venv" gguf==0.19.0 huggingface_hub
    "$1/venv/bin/hf" download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
        config.json tokenizer.json tokenizer_config.json model.safetensors --local-dir "$1/source"
    "$1/venv/bin/python" tests/peers/to_gguf.py "$1/source" "$1/smol.gguf"
    rm -r "$1/source"
}
