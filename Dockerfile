# One image for the operator, the shards, the gateway and the envshard command.

# The data plane is compiled here, so that the image itself holds no compiler.
FROM python:3.11-slim AS build
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends gcc libc6-dev >/dev/null
WORKDIR /usr/src/envshard
COPY . .
RUN pip wheel --quiet --no-deps --wheel-dir /wheel .

FROM python:3.11-slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# runsc, skopeo and uidmap are for sandboxes, and git for a requirement that is a repository.
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends \
    git libcap2-bin runsc skopeo uidmap >/dev/null && rm -r /var/lib/apt/lists
# No program becomes root. Those two get one capability each, in a pod that allows it.
RUN find /usr -perm /6000 -type f -exec chmod ug-s {} + \
    && setcap cap_setuid=ep /usr/bin/newuidmap cap_setgid=ep /usr/bin/newgidmap
# The second range of ids is for a pod with hostUsers: false, which has only 65,536 in all.
RUN useradd --uid 10001 --user-group --create-home envshard \
    && printf 'envshard:%s\n' 1879048192:65536 11000:54000 | tee /etc/subuid >/etc/subgid
WORKDIR /usr/src/envshard

# The dependencies have a layer of their own, which a change to the code leaves cached.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['operator'], sep='\n')" >requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

COPY --from=build /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && envshard --version | grep -F '(compiled)'

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/envshard
CMD ["envshard", "--help"]
