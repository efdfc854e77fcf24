---
- name: Read the cluster's format
  ansible.builtin.command: "{{ varve_cli }} --json upgrade status"
  register: varve_format_before
  changed_when: false
  check_mode: false

- name: Switch on the newest format
  ansible.builtin.command: "{{ varve_cli }} --json upgrade finish"
  register: varve_format_after
  changed_when: >-
    varve_format_after.rc == 0
    and (varve_format_after.stdout | from_json).format != (varve_format_before.stdout | from_json).format
