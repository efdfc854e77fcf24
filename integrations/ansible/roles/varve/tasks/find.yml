---
# Sets varve_members to the hosts that can admit this one. It is empty only if no cluster can exist yet.
- name: Ask the other hosts
  ansible.builtin.shell: |
    if [ ! -e /var/lib/varve/cluster.json ]; then echo new
    elif {{ varve_cli }} node list >/dev/null; then echo member
    else echo stopped
    fi
  delegate_to: "{{ item }}"
  loop: "{{ groups[varve_group] | reject('eq', inventory_hostname) | list }}"
  register: varve_survey
  ignore_unreachable: true
  changed_when: false

- name: Sort their answers
  vars:
    varve_answers: "{{ varve_survey.results | selectattr('stdout', 'defined') | list }}"
  ansible.builtin.set_fact:
    varve_members: "{{ varve_answers | selectattr('stdout', 'eq', 'member') | map(attribute='item') | list }}"
    varve_newcomers: "{{ varve_answers | selectattr('stdout', 'eq', 'new') | map(attribute='item') | list }}"

- name: Refuse to found a second cluster
  vars:
    varve_silent: "{{ groups[varve_group] | difference(varve_newcomers + [inventory_hostname]) }}"
  ansible.builtin.assert:
    that: varve_members | length > 0 or varve_silent | length == 0
    fail_msg: No node answers, but a cluster may exist on {{ varve_silent | sort | join(', ') }}. Start it first
    quiet: true
