---
# README.md, beside the playbook, describes these.
varve_package: ""
varve_listen: ""
varve_drives: []
varve_node_name: "{{ inventory_hostname }}"
varve_rack: ""
varve_flags: []
varve_smb: false
varve_group: varve
varve_allow_downtime: false
varve_finish_upgrade: false
varve_wait_seconds: 1800
