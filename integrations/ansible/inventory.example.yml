---
varve:
  hosts:
    node1:
      varve_listen: 192.0.2.11
    node2:
      varve_listen: 192.0.2.12
    node3:
      varve_listen: 192.0.2.13
  vars:
    ansible_host: "{{ varve_listen }}"
    varve_drives: [/dev/nvme1n1, /dev/nvme2n1]
    varve_flags: [--memory, 8G]
