---
- name: Wait until `varve status` finds all well
  ansible.builtin.command: "{{ varve_cli }} status"
  register: varve_status
  until: varve_status.rc == 0
  retries: "{{ varve_retries }}"
  delay: 2
  changed_when: false
