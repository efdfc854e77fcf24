---
- name: See whether the node is in a cluster
  ansible.builtin.stat:
    path: /var/lib/varve/cluster.json
    get_checksum: false
  register: varve_charter

- name: Find a cluster for it
  ansible.builtin.include_tasks: find.yml
  when: not varve_charter.stat.exists

- name: Install the software
  ansible.builtin.include_tasks: install.yml

- name: Hand over the node's work
  ansible.builtin.include_tasks: maintenance.yml
  when: varve_before.rc == 0

- name: Start the node
  vars:
    varve_joins: "{{ not varve_charter.stat.exists and varve_members | length > 0 }}"
    varve_founds: "{{ not varve_charter.stat.exists and varve_members | length == 0 }}"
    # The token goes by stdin: Ansible would put an environment on a command line, and show it with -vvv.
    varve_script: read -r VARVE_JOIN; export VARVE_JOIN; exec timeout "$0" /usr/sbin/varve-setup "$@"
  block:
    - name: Get a token
      ansible.builtin.command: "{{ varve_cli }} node token --valid-for 10m"
      delegate_to: "{{ varve_members | first if varve_joins else inventory_hostname }}"
      register: varve_token
      changed_when: false
      no_log: true
      when: varve_joins

    - name: Run varve-setup
      ansible.builtin.command:
        argv: >-
          {{ ['sh', '-c', varve_script, varve_wait_seconds | string] + varve_wanted.flags
             + (['--cluster'] if varve_founds else [])
             + ([] if varve_recorded else varve_drive_flags) }}
        stdin: "{{ varve_token.stdout | default('') }}"
      register: varve_setup
      changed_when: true
      failed_when: false
      no_log: true

    - name: Check that it has started
      ansible.builtin.assert:
        that: varve_setup.rc == 0
        fail_msg: "{{ varve_setup.stderr_lines + (['It is still not ready.'] if varve_setup.rc == 124 else []) }}"
        quiet: true

- name: Return the node to service
  ansible.builtin.command: "{{ varve_cli }} node maintenance {{ varve_node_name | quote }} --off"
  register: varve_return
  until: varve_return.rc == 0
  retries: "{{ varve_retries }}"
  delay: 2
  changed_when: true
  when: varve_charter.stat.exists

- name: Record what it runs with
  ansible.builtin.copy:
    content: "{{ varve_wanted | to_nice_json }}\n"
    dest: "{{ varve_record_path }}"
    mode: "0600"

# The other nodes wait before their own restart, so a cluster that needs a new node can still get one.
- name: Wait until all data is protected
  ansible.builtin.import_tasks: wait.yml
  when: inventory_hostname == ansible_play_hosts_all | last
