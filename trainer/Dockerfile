# The trainer's image. The build context is this folder:
#   docker build --build-arg DEVICE=gpu --tag IMAGE trainer
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Triton and DeepSpeed compile while a run is under way. MPI starts its ranks over SSH, with the run's own keys.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc ninja-build openmpi-bin openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

# torch brings the CUDA libraries; the driver comes from the node, and must be 580 or later.
COPY requirements.txt /opt/tunestack/
RUN python -m pip install --no-cache-dir --requirement /opt/tunestack/requirements.txt

ARG DEVICE=gpu
RUN if [ "$DEVICE" = cpu ]; then \
        python -m pip install --no-cache-dir --prefix /opt/intel-mpi impi-rt==2021.17.0; \
    fi

# sshd takes a password of "!", the default, for a locked account.
RUN useradd --uid 1000 --create-home --shell /bin/bash --password '*' trainer

COPY . /opt/tunestack/trainer
# On the path by a .pth file, which holds whatever a run does to PYTHONPATH.
RUN echo /opt/tunestack > "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/tunestack.pth" \
    && python -m compileall -q /opt/tunestack \
    && chmod -R a+rX /opt/tunestack
# So that a broken package fails the build, and not a run that has waited for its GPUs.
RUN DS_ACCELERATOR=cpu python -c "import bitsandbytes, deepspeed, trainer.fast.liger, trainer.generate.run, trainer.inference.harness, trainer.serve.check, trainer.train.run, trainer.tasks.sft"

ENV PATH=/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /home/trainer
CMD ["python", "-m", "trainer.launch", "--help"]
