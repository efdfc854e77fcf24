---
- name: Check the play and the inventory
  ansible.builtin.assert:
    that: "{{ item.holds }}"
    fail_msg: "{{ item.advice }}"
    quiet: true
  loop:
    - holds: "{{ ansible_play_batch | length == 1 }}"
      advice: "This role takes one node at a time: give the play `serial: 1`"
    - holds: "{{ varve_listen | length > 0 }}"
      advice: Set varve_listen to this node's IP address
    - holds: "{{ varve_drives is not string and varve_drives | length > 0 }}"
      advice: Set varve_drives to a list of this node's drives
    - holds: "{{ varve_flags is not string }}"
      advice: Make varve_flags a list, such as [--memory, 8G]
  loop_control:
    label: ""

- name: Read the package
  ansible.builtin.stat:
    path: "{{ varve_package }}"
    checksum_algorithm: sha256
    follow: true
  delegate_to: localhost
  become: false
  register: varve_package_file

- name: Check the package
  ansible.builtin.assert:
    that: varve_package_file.stat.checksum is defined
    fail_msg: Set varve_package to the absolute path of a package from packaging/build-deb
    quiet: true

- name: Read what the last run left
  ansible.builtin.command: cat {{ varve_record_path }}
  register: varve_record
  changed_when: false
  failed_when: false
  check_mode: false

- name: Ask the node for its cluster
  ansible.builtin.command: "{{ varve_cli }} --json node list"
  register: varve_before
  changed_when: false
  failed_when: false
  check_mode: false

- name: Bring the node up to date
  when: varve_before.rc != 0 or varve_recorded != varve_wanted
  block:
    - name: Say what a real run would do
      ansible.builtin.debug:
        msg: The node would be installed, and started or restarted
      changed_when: true
      when: ansible_check_mode

    - name: Install and start it
      ansible.builtin.include_tasks: change.yml
      when: not ansible_check_mode

- name: Add the drives that it lacks
  ansible.builtin.include_tasks: drives.yml
  when: varve_before.rc == 0 or not ansible_check_mode

- name: Finish the upgrade
  ansible.builtin.include_tasks: finish.yml
  when: varve_finish_upgrade | bool and inventory_hostname == ansible_play_hosts_all | last
