---
- name: List the drives
  ansible.builtin.command: "{{ varve_cli }} --json drive list"
  register: varve_drive_list
  changed_when: false
  check_mode: false

- name: Resolve the paths of those that are wanted, and of those that it has
  vars:
    varve_listing: "{{ varve_drive_list.stdout | from_json }}"
    varve_own: "{{ varve_listing.drives | selectattr('node', 'eq', varve_listing.node) | map(attribute='path') }}"
    # Options follow a single comma, and a double one stands for a comma in the path.
    varve_paths: "{{ varve_drives | map('regex_search', '^(?:[^,]|,,)*') | map('replace', ',,', ',') }}"
  ansible.builtin.command:
    argv: "{{ ['realpath', '--canonicalize-missing', '--'] + varve_paths | list + varve_own | list }}"
  register: varve_real
  changed_when: false
  check_mode: false

- name: Add a drive
  ansible.builtin.command: "{{ varve_cli }} drive add {{ item.0 | quote }}"
  loop: "{{ varve_drives | zip(varve_real.stdout_lines) | list }}"
  when: item.1 not in varve_real.stdout_lines[varve_drives | length :]
  changed_when: true
