---
- name: Install, form, grow and upgrade a Varve cluster
  hosts: varve
  become: true
  gather_facts: false
  # So the first node that fails also ends the run.
  serial: 1
  roles:
    - varve
