ARG BASE=localhost/envshard:0.5.0
FROM $BASE
# For packages that your env needs:
#   USER root
#   RUN pip install ale-py
#   USER 10001:10001
COPY corridor.py /opt/envs/
ENV PYTHONPATH=/opt/envs
