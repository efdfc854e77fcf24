---
- name: Look at the cluster
  ansible.builtin.set_fact:
    varve_cluster: "{{ varve_before.stdout | from_json }}"

- name: Check that the others can take over
  ansible.builtin.assert:
    that: varve_cluster.nodes | length >= 3 or varve_allow_downtime | bool
    fail_msg: With under three nodes, a restart stops all clients. Set varve_allow_downtime to accept that
    quiet: true

- name: Put the node in maintenance
  vars:
    varve_self: "{{ varve_cluster.nodes | selectattr('id', 'eq', varve_cluster.node) | first }}"
  when: varve_cluster.nodes | length >= 3
  block:
    - name: Wait for the node before it
      ansible.builtin.import_tasks: wait.yml
      when: not varve_self.maintenance

    - name: Enter maintenance
      ansible.builtin.command: "{{ varve_cli }} node maintenance {{ varve_cluster.node }}"
      register: varve_maintenance
      until: varve_maintenance.rc == 0
      retries: "{{ varve_retries }}"
      delay: 2
      changed_when: true
