<topology version="2.0">
  <object type="Machine" cpuset="0x0000ffff">
    <object type="Package" os_index="0" cpuset="0x000000ff">
      <object type="NUMANode" os_index="0" cpuset="0x000000ff"/>
      <object type="Bridge" bridge_type="0-1">
        <object type="Bridge" pci_busid="0000:10:01.0" pci_type="0604 [8086:2030] [8086:0000] 04">
          <object type="PCIDev" pci_busid="0000:11:00.0" pci_type="0302 [10de:1db1] [10de:1212] a1">
            <object type="OSDev" gp_index="7" name="nvml0"><info name="GPUModel" value="Tesla V100-SXM2-16GB"/></object>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x0000ff00">
      <object type="NUMANode" os_index="1" cpuset="0x0000ff00"/>
      <object type="Bridge" bridge_type="0-1">
        <object type="Bridge" pci_busid="0000:80:01.0" pci_type="0604 [8086:2030] [8086:0000] 04">
          <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:1db1] [10de:1212] a1">
            <object type="OSDev" gp_index="8" name="nvml1"><info name="GPUModel" value="Tesla V100-SXM2-16GB"/></object>
          </object>
        </object>
      </object>
    </object>
  </object>
  <distances2hetero name="NVLinkBandwidth">
    <indexes>OSDev:7 OSDev:8</indexes>
    <u64values>1000000 50000 50000 1000000</u64values>
  </distances2hetero>
</topology>
